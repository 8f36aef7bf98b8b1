"""The checkpoint format, saving, restoring and export. Users reach it through `de.train`."""
