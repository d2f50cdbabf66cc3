// Only the visible answers become DOM elements, so thousands of rows stay fast.
const INITIAL_ROW_COUNT = 6;
const PAGE_SIZE = 50;
const selectElement = (selector) => document.querySelector(selector);
const rows = JSON.parse(selectElement("#rows").textContent).map((texts) => ({
  texts,
  kind: texts[0],
  searchText: texts.slice(1).join("\n").toLowerCase(),
}));

function createCard(row) {
  const element = selectElement("#change").content.firstElementChild.cloneNode(true);
  element.dataset.kind = row.kind;
  element.querySelectorAll("[data-text]").forEach((slot, i) => (slot.textContent = row.texts[i]));
  return element;
}

function showRows(maxRows) {
  const words = selectElement("#search").value.toLowerCase().split(/\s+/);
  const kind = selectElement("[name=kind]:checked").value;
  const matches = rows.filter(
    (row) => (!kind || row.kind === kind) && words.every((word) => row.searchText.includes(word)),
  );
  const [matchCount, total] = [matches, rows].map((list) => list.length.toLocaleString("en"));
  selectElement("#found").textContent = `${matchCount} of ${total} changed answers`;
  selectElement("#changes").replaceChildren(...matches.slice(0, maxRows).map(createCard));
  selectElement("#more").hidden = matches.length <= maxRows;
}

selectElement(".search").addEventListener("input", () => showRows(INITIAL_ROW_COUNT));
selectElement("#more").addEventListener("click", () =>
  showRows(selectElement("#changes").children.length + PAGE_SIZE),
);
showRows(INITIAL_ROW_COUNT);

// MLflow shows the page in a frame that does not follow links.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    if (window === window.top) return;
    event.preventDefault();
    selectElement(link.hash).scrollIntoView();
  });
}
