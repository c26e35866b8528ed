# Reddit posts and their authors' summaries, for supervised training: the Webis TL;DR corpus (Völske et al.,
# 2017) as filtered for "Learning to summarize from human feedback" (Stiennon et al., 2020).
tokenizer: EleutherAI/pythia-160m
sources:
  - name: tldr
    path: vwxyzjn/summarize_from_feedback_tldr_3_filtered
    recipe: tldr
index: {strategy: bins, batch_size: 64}
