"""Writes the function table of sql.md from the declarations. `make docs` runs it."""

from pathlib import Path

from streamdq.core.sql.functions import FUNCTIONS_BY_CATEGORY

PAGE_PATH = Path(__file__).with_name("sql.md")
HEADING = "## Functions\n"


def render_page() -> str:
    head, _, rest = PAGE_PATH.read_text("utf-8").partition(HEADING)
    lines = [head + HEADING, "A function gives null if an argument is null, unless its description mentions null."]
    for category, functions in FUNCTIONS_BY_CATEGORY.items():
        lines += ["", f"| {category} | Result |", "|---|---|"]
        for function in (function for function in functions if function.usage):
            aliases = [f"`{name}`" for name in function.names.split()[1:] if name.isidentifier()]
            lines.append(f"| {', '.join([f'`{function.usage}`', *aliases])} | {function.help} |")
    return "\n".join(lines) + "\n" + rest[rest.index("\n## ") :]


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
