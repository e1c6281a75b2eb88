"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

StudyFile = Annotated[Path, typer.Argument(metavar="STUDY", help="The study's TOML file.")]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Replaces one value of the study, such as training.rounds=5."),
]
Jobs = Annotated[int | None, typer.Option(metavar="N", help="How many cores to use. The default is all of them.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="Where image networks run: auto, cpu, cuda, cuda:N or mps.")]
