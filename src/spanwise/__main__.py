"""`python -m spanwise` is the `spanwise` command."""

from spanwise.cli._main import main

raise SystemExit(main())
