"""`hostler prepare`: an artifact as a folder that the C runner in native/ opens."""
