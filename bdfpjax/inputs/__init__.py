"""Arrays, tables and graphs in memory, with their names, units and dates."""
