"""``python -m lightning_fairmeta`` is the ``fairmeta`` command."""

from lightning_fairmeta.cli import main

if __name__ == "__main__":
    main()
