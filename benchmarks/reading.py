"""CPU time to read 1,000,000 numbers in each text format: python benchmarks/reading.py"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np

from bugs2pymc.data import read_inputs


def main() -> None:
    values = np.random.default_rng(1).normal(size=1_000_000).round(6).tolist()
    number_texts = list(map(str, values))
    rows = list(zip(*(number_texts[column::4] for column in range(4)), strict=True))
    files = {
        "dump.R": f"y <- c({', '.join(number_texts)})",
        "rectangular.txt": "\n".join(["y[,1] y[,2] y[,3] y[,4]", *map(" ".join, rows), "END"]),
        "table.csv": "\n".join(["y[,1],y[,2],y[,3],y[,4]", *map(",".join, rows)]),
        "decimal-commas.csv": "\n".join(
            ["y[,1];y[,2];y[,3];y[,4]", *(";".join(row).replace(".", ",") for row in rows)]
        ),
        "object.json": json.dumps({"y": values}),
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, text in files.items():
            path = Path(directory, name)
            path.write_text(text, encoding="utf-8")
            start_time = time.process_time()
            parsed_values = read_inputs("model { s <- sum(y) }", path).resolve_dialect("jags").data["y"]
            print(f"{name:20} {time.process_time() - start_time:.2f} s")
            assert parsed_values.ravel().tolist() == values


if __name__ == "__main__":
    main()
