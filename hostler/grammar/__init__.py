"""The `.hir` text language."""
