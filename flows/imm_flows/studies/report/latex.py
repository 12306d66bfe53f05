"""A table as LaTeX."""

import pandas as pd

_ESCAPES = str.maketrans(
    {letter: rf"\{letter}" for letter in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': "''",
        "[": "{[}",
        "*": "{*}",
        "\n": " ",
        "\r": " ",
        "±": r"$\pm$",
        "→": r"$\rightarrow$",
    }
)


def latex_table(table: pd.DataFrame, caption: str) -> str:
    """A booktabs table in which every cell and the caption are plain text."""
    header, *rows = (
        " & ".join(str(cell).translate(_ESCAPES) for cell in row) + r" \\"
        for row in [list(table.columns), *table.to_numpy().tolist()]
    )
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption.translate(_ESCAPES)}}}"]
    lines += [rf"\begin{{tabular}}{{{'l' * len(table.columns)}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])
