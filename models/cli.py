"""The command-line options common to the example scripts."""

import argparse
from pathlib import Path


def create_directory(name: str) -> Path:
    Path(name).mkdir(parents=True, exist_ok=True)
    return Path(name)


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="run a reduced version")
    parser.add_argument(
        "--output", type=create_directory, default="output", help="the directory for figures"
    )
    return parser
