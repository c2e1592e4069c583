"""Two sentinels' talk through a real store, which torchrun may keep or make anew between attempts."""

from harness import ROOT, free_port

PREAMBLE = """
import sys
sys.path.insert(0, {tests!r})
from harness import wait_for
from torch.distributed import TCPStore
from lit_gpuguard.diagnosis.evidence import Evidence, Rank
from lit_gpuguard.link.messages import Store
from lit_gpuguard.sentinel.exchange import Announcement, Bulletin, Exchange, Orders

address = Store("127.0.0.1", {port})
def serve():
    return TCPStore(*address, is_master=True, wait_for_workers=False)
def speak(node, step):
    node.outgoing = (Bulletin(Evidence([Rank(rank=2, step=step)])), Evidence([]))
def heard_step(hub):
    return hub.nodes and hub.nodes[2].bulletin.evidence.ranks[0].step
"""


def run(lab, code):
    preamble = PREAMBLE.format(tests=str(ROOT / "tests"), port=free_port())
    job = lab.run(lab.script(f"{preamble}{code}\nprint('done', flush=True); __import__('os')._exit(0)"))
    assert job.output.endswith("done\n"), job.output


def test_the_verdict_of_an_earlier_attempt_is_not_obeyed(lab):
    code = """
store = serve()
earlier = Exchange(address, is_hub=True)
earlier.orders = Orders(verdicts=1, verdict=Announcement("the earlier verdict", "", ends_job=True))
rounds = earlier.rounds
wait_for(lambda: earlier.rounds > rounds + 1)
earlier._write = lambda *_: None  # its sentinel has gone, and its orders stay in the store
rounds = earlier.rounds
wait_for(lambda: earlier.rounds > rounds + 1)

node = Exchange(address, is_hub=False)
wait_for(lambda: node.rounds > 2)
assert node.orders.verdict is None and node.hub_heard_at is None
Exchange(address, is_hub=True)
wait_for(lambda: node.hub_heard_at)
assert node.orders.verdict is None
"""
    run(lab, code)


def test_the_nodes_find_each_other_again_in_a_new_store(lab):
    code = """
store, hub, node = serve(), Exchange(address, is_hub=True), Exchange(address, is_hub=False)
speak(node, step=1)
wait_for(lambda: heard_step(hub) == 1)
del store
wait_for(lambda: hub.has_failed and node.has_failed)
store = serve()
speak(node, step=2)
wait_for(lambda: heard_step(hub) == 2)
"""
    run(lab, code)
