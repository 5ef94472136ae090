"""`audit`: how each retrieved passage moves the belief in a claim."""
