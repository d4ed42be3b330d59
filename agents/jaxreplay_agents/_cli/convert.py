"""`jaxreplay convert`: any log that is read, written as a Minari data set."""

import argparse
import json
import os

from jaxreplay import datasets
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._cli import sources


def convert(args: argparse.Namespace) -> int:
    """Runs the command, and returns its exit status."""
    with sources.reporting():
        log = sources.stream(args.files, args)
        try:
            if isinstance(log, datasets.Stream):
                log.save(args.out, allow_partial=args.allow_partial)
            else:
                log.save(args.out)
        except FileExistsError as error:
            raise InputError(f"{args.out} exists. Give a new or empty folder as OUT.") from error
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else " ".join(str(error).split())
            raise InputError(f"cannot write to {args.out}: {cause}.") from error
    metadata = json.loads((args.out.expanduser() / "data" / "metadata.json").read_text())
    counts = f"{metadata['total_episodes']:,} episodes, {metadata['total_steps']:,} transitions"
    for note in sources.shortened(sources.notes_of(log)):
        print(note)
    print(f"Wrote {counts} to {args.out}")
    return 0
