name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-22.04, machine: x86_64 }
          - { runner: ubuntu-22.04-arm, machine: aarch64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install
      - name: The program, with its man page and completions
        env:
          NAME: tb-prune-${{ matrix.machine }}-linux
        run: |
          cargo build --release --locked -p tb-prune
          mkdir "$NAME" dist
          cp target/release/tb-prune README.md LICENSE-* "$NAME"
          "$NAME/tb-prune" manpage > "$NAME/tb-prune.1"
          for shell in bash zsh fish; do "$NAME/tb-prune" completions "$shell" > "$NAME/tb-prune.$shell"; done
          "$NAME/tb-prune" --output "$RUNNER_TEMP/pruned"
          tar -czf "dist/$NAME.tar.gz" "$NAME"
      - name: The wheel
        run: pipx run maturin build --release --locked --manifest-path python/Cargo.toml --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.machine }}
          path: dist

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --generate-notes --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
