"""Cut-outs pasted into scenes, with exact boxes."""
