"""Checks and times every feature on a GPU, beside transformers in bfloat16. It downloads nothing.

The model has random weights in the shape of Llama-3.1-8B, and a tokenizer that is trained on the inputs. Its generated
text repeats itself, which favours draft tokens, so generation is also timed without them. `--tiny` runs anywhere, and
shows only that the script works.
"""

# torch imports a package named `cuda`, which this file shadows for every benchmark. So it imports nothing by default.
if __name__ == "__main__":
    from gpu_sections import main

    main(__doc__)
