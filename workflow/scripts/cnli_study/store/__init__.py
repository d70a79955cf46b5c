"""The content-addressed store of runs, in results/STUDY/store/KEY/ATTEMPT/. Runs never move."""
