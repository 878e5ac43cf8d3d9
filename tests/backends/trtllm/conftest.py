import sys

from tests.support.trtllm import STAND_IN

sys.path.append(str(STAND_IN))  # for the tests that import the adapter themselves
