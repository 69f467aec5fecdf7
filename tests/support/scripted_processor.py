"""The engine's half of `scripted_model.py`: shows the test each prompt, and writes its reply."""

import json
import os
import socket

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


class Scripted(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        reply = []

        def write(prompt_ids, output_ids, logits):
            if not reply:
                with socket.socket(socket.AF_UNIX) as test:
                    test.connect(os.environ["SCRIPTED_MODEL_SOCKET"])
                    test.sendall(json.dumps(prompt_ids).encode())
                    test.shutdown(socket.SHUT_WR)
                    reply.extend(json.load(test.makefile()))
            # Added, not set: a token that the grammar forbids stays forbidden.
            logits[reply[min(len(output_ids), len(reply) - 1)]] += 1e4
            return logits

        return write
