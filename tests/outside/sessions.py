"""The long session of each coding agent: its runs, and what the model does in each."""

import base64
from dataclasses import dataclass, field, replace

from tests.outside.scripted_model import FINDING, SUBTASK, Move
from tests.support.gateway import KEY

NOTE = "The note says that beans are in the jar."
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
PDF = b"""%PDF-1.4
1 0 obj <</Type /Catalog /Pages 2 0 R>> endobj
2 0 obj <</Type /Pages /Kids [3 0 R] /Count 1>> endobj
3 0 obj <</Type /Page /Parent 2 0 R /MediaBox [0 0 72 72]>> endobj
trailer <</Root 1 0 R>>
%%EOF
"""
PATCH = "*** Begin Patch\n*** Add File: count.txt\n+41\n*** End Patch\n"
FULL = 990_000
"""So many tokens of prompt make either agent compact."""


def write_files(folder):
    folder.mkdir()
    (folder / "note.txt").write_text(NOTE)
    (folder / "dot.png").write_bytes(base64.b64decode(PNG))
    (folder / "paper.pdf").write_bytes(PDF)


@dataclass
class Run:
    name: str
    command: list
    moves: list
    sub_agent: list = field(default_factory=list)
    summary: list = field(default_factory=list)


class Agent:
    def __init__(self, programs, home, folder):
        self.programs = programs
        self.home = home
        self.folder = folder


class Codex(Agent):
    models = ("gpt-5.5", "gpt-6.3-astra")

    def point_at(self, url):
        """Codex gets no retries, which would hide a failure."""
        (self.home / "config.toml").write_text(
            f"""model_provider = "gateway"
            [model_providers.gateway]
            name = "gateway"
            base_url = "{url}/v1"
            env_key = "CODEX_API_KEY"
            stream_max_retries = 0
            request_max_retries = 0
            [features]
            multi_agent_v2 = true
            [analytics]
            enabled = false
            """
        )
        return {"HOME": str(self.home), "CODEX_HOME": str(self.home), "CODEX_API_KEY": KEY}

    def command(self, *words, model=models[0], sandbox="danger-full-access"):
        options = ["--skip-git-repo-check", "--model", model, "--sandbox", sandbox]
        return [self.programs / "codex", "exec", *options, *words]

    def runs(self):
        read = Move("exec_command", {"cmd": "cat note.txt"})
        image = Move("view_image", {"path": str(self.folder / "dot.png")})
        # Codex has no way to send a PDF as a file. It can only try it as an image, and print it.
        pdf = [
            Move("view_image", {"path": str(self.folder / "paper.pdf")}),
            Move("exec_command", {"cmd": "cat paper.pdf"}),
        ]
        patch = Move("apply_patch", {"input": PATCH})
        spawn = [
            Move("spawn_agent", {"task_name": "beans", "message": SUBTASK}),
            Move("wait_agent", {"timeout_ms": 60_000}, unless=FINDING),
        ]
        resume = ("resume", "--last", "Go on.")
        moves = [read, image, *pdf, patch, *spawn, Move()]
        yield Run("work", self.command("Begin."), moves, [read, Move(text=FINDING)])
        yield Run("sandbox", self.command(*resume, sandbox="workspace-write"), [Move()])
        impatient = ("-c", "model_providers.gateway.stream_idle_timeout_ms=2000")
        yield Run("pings", self.command(*impatient, *resume), [Move(silence=5)])
        yield Run("failover", self.command(*resume), [read, Move(failure="overloaded"), read, read, Move()])
        # An overflow ends Codex's turn, at OpenAI too. It compacts when the next one starts.
        yield Run("overflow", self.command(*resume), [read, Move(failure="overflow")])
        yield Run("after overflow", self.command(*resume), [read, Move()], summary=[Move(failure="overflow")])
        yield Run("compaction", self.command(*resume), [replace(read, prompt_tokens=FULL), read, Move()])
        search = Move("tool_search", {"query": "goal"})
        yield Run("tool search", self.command(*resume), [search, Move("get_goal", {}), Move()])
        script = Move("exec", {"input": "text(await tools.exec_command({cmd: 'cat note.txt'}))"})
        yield Run("model", self.command(*resume, model=self.models[1]), [script, script, Move()])


class CodexAsOpenAI(Codex):
    """It takes the gateway for OpenAI, and so asks it to compact."""

    def point_at(self, url):
        environment = super().point_at(url)
        (self.home / "config.toml").write_text(
            f'openai_base_url = "{url}/v1"\n[analytics]\nenabled = false\n'
        )
        return environment

    def runs(self):
        read = Move("exec_command", {"cmd": "cat note.txt"})
        moves = [read, replace(read, prompt_tokens=FULL), read, Move(failure="overloaded"), Move()]
        yield Run("compaction", self.command("Begin."), moves)


class ClaudeCode(Agent):
    models = ("claude-opus-5-6", "claude-sonnet-5-6")

    def point_at(self, url):
        return {
            "HOME": str(self.home),
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
        }

    def command(self, *words, model=models[0]):
        return [self.programs / "claude", "-p", *words, "--model", model, "--allowedTools", "Read,Agent"]

    def read(self, name):
        return Move("Read", {"file_path": str(self.folder / name)})

    def runs(self):
        read = self.read("note.txt")
        spawn = Move("Agent", {"description": "Count beans", "prompt": SUBTASK, "run_in_background": False})
        resume = ("Go on.", "--continue")
        moves = [read, self.read("dot.png"), self.read("paper.pdf"), spawn, Move()]
        yield Run("work", self.command("Begin."), moves, [read, Move(text=FINDING)])
        yield Run("failover", self.command(*resume), [read, Move(failure="overloaded"), read, read, Move()])
        yield Run("compaction", self.command(*resume), [replace(read, prompt_tokens=FULL), read, Move()])
        yield Run("overflow", self.command(*resume), [read, Move(failure="overflow"), read, Move()])
        search = Move("ToolSearch", {"query": "select:CronList", "max_results": 1})
        yield Run("tool search", self.command(*resume), [search, Move("CronList", {}), Move()])
        yield Run("model", self.command(*resume, model=self.models[1]), [read, Move()])


AGENTS = {"codex": Codex, "codex-as-openai": CodexAsOpenAI, "claude": ClaudeCode}
