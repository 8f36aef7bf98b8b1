"""Keras layers and callbacks. Users reach them through `de.keras`."""
