"""Gets interactions and outcomes into and out of a log, and filters, summarises and erases them."""
