"""Class splits and other tables that are installed with the package."""
