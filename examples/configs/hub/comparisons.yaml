# Pairs of summaries, and the one that OpenAI's labellers preferred, for a reward model: from "Learning to
# summarize from human feedback" (Stiennon et al., 2020). A script makes this dataset, so mixprep reads the
# Hub's Parquet copy of it.
tokenizer: EleutherAI/pythia-160m
sources:
  - name: comparisons
    path: openai/summarize_from_feedback
    config: comparisons
    recipe: comparisons
index: {strategy: bins, batch_size: 64}
