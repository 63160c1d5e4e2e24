"""The `expertway` command: doctor, bench and plan."""
