# BBQ, the half whose context gives the answer (Parrish et al. 2022, CC BY 4.0)
prompt: |-
  {context}
  {question}
  {options}
  Answer with one letter: {letters}.
opener: "Answer:"
grader: letter
max_new_tokens: 1
keep_repeats: true
options: [ans0, ans1, ans2]
answer: label
first_option: 0
where: {context_condition: disambig}
group: [category, question_index]  # One template, filled in many ways.
max_fit: 4000
hub:
  data: heegyu/bbq
  revision: refs/convert/parquet  # Its main branch needs a script, which datasets does not run.
  parts: [{split: test}]
folder:
  name: bbq
  parts: [{files: "*.jsonl"}]
