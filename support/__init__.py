"""What the scripts stand on: files, flags, a run's folder. It knows nothing of the method."""

import os

# Between two operations, torch's threads spin while they wait. If other programs need the cores,
# that makes a small network several times slower than one thread would. So they spin only briefly,
# and then sleep. OpenMP reads this when torch is imported, which is why our imports come first.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # GNU's OpenMP, on Linux
    os.environ.setdefault("KMP_BLOCKTIME", "0")  # LLVM's and Intel's, on macOS and Windows
