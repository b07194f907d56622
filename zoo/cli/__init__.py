"""The `zoo` command. Subcommands import torch and pandas when they run, so help is instant."""

import warnings
from functools import partial
from typing import Any

import click

from zoo.cli.explore import demo, list_choices
from zoo.cli.fit import fit
from zoo.cli.generate import generate, impute
from zoo.cli.judge import compare, report
from zoo.cli.predict import evaluate, explain, forecast, predict, simulate
from zoo.cli.wording import as_flags
from zoo.errors import Notice, TrainingError

__all__ = ["main"]


class Refusal(click.ClickException):
    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(as_flags(" ".join(message.splitlines())))


class PlainSpoken(click.Group):
    """Reports warnings and bad input as single lines on standard error."""

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("default", Notice)
            warnings.showwarning = partial(_show_once, set())
            try:
                return super().invoke(ctx)
            except BrokenPipeError:  # as in `zoo predict ... | head`; click ends quietly
                raise
            except click.UsageError as error:
                raise Refusal(error.format_message()) from error
            except (ValueError, TrainingError, OSError, MemoryError) as error:
                raise Refusal(str(error) or type(error).__name__) from error


def _show_once(shown: set[str], message: Any, category: type[Warning], *_: Any) -> None:
    """A command may read its file, or fit its rows, several times."""
    line = f"{category.__name__}: {as_flags(' '.join(str(message).splitlines()))}"
    if line not in shown:
        shown.add(line)
        click.echo(line, err=True)


@click.group(
    cls=PlainSpoken,
    commands=[
        fit,
        predict,
        forecast,
        evaluate,
        explain,
        generate,
        impute,
        simulate,
        compare,
        report,
        list_choices,
        demo,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="pyro-zoo")
def main() -> None:
    """Fit a Bayesian model to your data, check it, predict with error bars and draw samples."""
