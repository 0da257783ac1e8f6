"""Runs normfed. `python launch.py --help` lists the flags."""

from normfed import cli

if __name__ == "__main__":
    cli.run()
