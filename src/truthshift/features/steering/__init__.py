"""`fit`, `generate` and `export`: steering, and the scoring of questions that it is fitted on."""
