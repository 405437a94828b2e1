"""`python -m crewledger.server` is the `crewledger` command."""

from crewledger.server.cli import main

if __name__ == "__main__":
    main()
