"""Writes the generated reference pages. `make format` runs it."""

from docs import api_page, commands_page, settings_page

GENERATORS = (api_page, commands_page, settings_page)

if __name__ == "__main__":
    for generator in GENERATORS:
        generator.PAGE_PATH.write_text(generator.render_page(), encoding="utf-8")
