"""What differs between sites: learning it from a run or two, and how well that works on the published runs."""
