"""Running a native file from its packed codes."""
