"""`demoreel view`: a local server, and the pages that it serves. It only presents what the tools return."""
