"""`python -m expertway` is the `expertway` command."""

from expertway.command.main import main

if __name__ == "__main__":
    main()
