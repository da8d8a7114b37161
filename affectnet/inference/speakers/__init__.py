"""Who spoke when: the sources of speaker turns, segmentation at the turns, and the summary of each speaker."""
