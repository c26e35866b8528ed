# A GitHub Actions workflow that builds the mixture whenever its config or data changes.
# `expect` in the config fails the job if a source shrinks or too much of it is dropped.
name: prepare data
on:
  push:
    paths: [mixture.yaml, "data/**"]
jobs:
  prepare:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.13"}
      # Sources are cached by content, so only those that changed are tokenized again.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/mixprep
          key: mixprep-${{ github.sha }}
          restore-keys: mixprep-
      # MIXPREP_GIT is a repository variable: the git URL of mixprep, with @COMMIT.
      - run: pip install "git+${{ vars.MIXPREP_GIT }}"
      - name: Build and check
        run: |
          mixprep mix mixture.yaml --out prepared --visualize --json > summary.json
          mixprep verify prepared
      - uses: actions/upload-artifact@v4
        with:
          name: report
          path: |
            summary.json
            prepared/visuals/report.html
