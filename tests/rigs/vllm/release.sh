# Which vLLM the rig runs: the newest that Cairn supports, or the oldest with CAIRN_TEST_VLLM=oldest.
case ${CAIRN_TEST_VLLM:-newest} in
  newest) VLLM=0.36.0 SDIST_SHA256=bed160ade6d9683b1001be352e5c8f23a32173185044aca96a8d0f23223f369a ;;
  oldest) VLLM=0.33.0 SDIST_SHA256=f4c33c2503d52bb411146afa9618a4f48bed68912f617e6803ac8d76e4c74112 ;;
  *) echo "CAIRN_TEST_VLLM must be newest or oldest" >&2; exit 2 ;;
esac
DIR=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)/.cache/vllm-$VLLM
