"""Statistics, charts, tables and HTML pages for reports."""
