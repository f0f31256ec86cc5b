"""The built-in passage pool, its template language and its template files."""
