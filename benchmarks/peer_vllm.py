"""vLLM, with prefix caching, in this process and on all the cores."""

import os

from harness import Job, serve, time_generation


def measure(job: Job) -> Job:
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_NO_USAGE_STATS": "1"}
    os.environ |= {"VLLM_CPU_OMP_THREADS_BIND": f"0-{job['threads'] - 1}", "VLLM_HOST_IP": "127.0.0.1"}
    import vllm

    llm = vllm.LLM(job["model"], dtype=job["dtype"], max_model_len=1024, enable_prefix_caching=True)

    def generate(prompts: list[list[int]], lengths: list[int]) -> list[int]:
        llm.reset_prefix_cache()  # as it must be after each update of the weights
        settings = [vllm.SamplingParams(max_tokens=n, ignore_eos=True, detokenize=False) for n in lengths]
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
        return [len(output.outputs[0].token_ids) for output in outputs]

    return {"seconds": time_generation(generate, job), "version": vllm.__version__}


if __name__ == "__main__":
    serve(measure)
