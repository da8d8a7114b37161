"""Synthetic lexicons in the published layouts of the four Finnish presets."""

import xlwt

EMOTIONS = "positive negative anger anticipation disgust fear joy sadness surprise trust"
NORMS = ["Familiarity", "Valence", "Emotional Charge", "Offensiveness", "Concreteness"]


def write_xls(path, rows):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("words")
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            sheet.write(row, column, cell)
    workbook.save(str(path))


def write_presets(directory):
    """Write a file for each preset, and return the paths for ``Lexicon.presets``."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = {"SELF": "SELF.tsv", "FEIL": "FEIL.tsv", "nouns210": "nouns210.xls", "nouns420": "nouns420.xls"}
    paths = {name: directory / path for name, path in paths.items()}
    text = f"word {EMOTIONS} Sum\ngood 1 0 0 0 0 0 1 0 0 0 2\nbad 0 1 1 0 0 0 0 0 0 0 2\n"
    paths["SELF"].write_text(text.replace(" ", "\t"))
    text = "word finnish-fi emotion emotion-intensity-score\nx good joy 0.8\ny good trust 0.4\nz bad anger 0.5\n"
    paths["FEIL"].write_text(text.replace(" ", "\t"))
    norms = [
        f"{language} {norm} {statistic}"
        for language in ("Finnish", "English")
        for norm in NORMS
        for statistic in ("mean", "SD")
    ]
    write_xls(paths["nouns210"], [["ID", "Finnish Word", *norms], [1, "DAY ", *range(20)]])
    header = [
        ["Finnish word", "Engl. Transl.", "Valence", "", "", "", "Arousal", "", "", ""],
        ["", "", *["All", "", "Women", ""] * 2],
        ["", "", *["M", "SD"] * 4],
    ]
    write_xls(paths["nouns420"], [*header, ["day", "x", *(number / 10 for number in range(1, 9))]])
    return {name: str(path) for name, path in paths.items()}
