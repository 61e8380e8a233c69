"""The parts of the wire formats that several APIs share."""
