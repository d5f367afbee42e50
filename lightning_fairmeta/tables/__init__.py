"""From a file or a DataFrame to typed and encoded columns, with warnings about those that look wrong."""
