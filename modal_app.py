"""`modal run modal_app.py --scout plateau --round 2` is `colorscout submit plateau --round 2`."""

import modal

from colorscout.cli import main

app = modal.App("colorscout-submit")


@app.local_entrypoint()
def submit(*arguments: str) -> None:
    """Takes every option of `colorscout submit`. The jobs get a detached app of their own."""
    words = [word.removeprefix("--scout=") for word in arguments if word != "--scout"]
    try:
        main(["submit", *words], "modal run modal_app.py")
    except SystemExit as ended:
        if ended.code:
            raise
