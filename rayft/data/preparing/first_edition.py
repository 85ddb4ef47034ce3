"""What a run is told that began before the labels of reasoning and tool data were corrected."""

CORRECTIONS = (
    "thoughts that a template deletes, the token that ends an answer, tools and their arguments, flags on "
    "messages, history, `label: false`, images, and JSON-typed columns"
)
KEPT = (
    "This run continues on the tokens and labels that it began with, which an earlier rayft prepared. "
    f"A new run may get other ones: the handling of {CORRECTIONS} has been corrected since."
)
LOST = (
    "This run began under an earlier rayft, and the tokenized data that it prepared is gone or is for other "
    f"files. It cannot be made again if the data holds what has been corrected since: {CORRECTIONS}.\n"
    "To go on from the run's weights, write them out with `rayft export RUN FOLDER`, and start a run of "
    "another name with lora.init_from=FOLDER, or with model.name=FOLDER if all weights were trained."
)
