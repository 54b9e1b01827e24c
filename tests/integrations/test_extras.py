import tomllib

from support.hosting import REPOSITORY

EXTRAS = {
    "pydantic_ai": "pydantic-ai",
    "openai_agents": "openai-agents",
    "mcp": "mcp",
    "opentelemetry": "opentelemetry",
}
WITHOUT_THE_LIBRARIES = """
    import importlib
    for name in "agents jsonschema mcp openai opentelemetry pydantic_ai".split():
        sys.modules[name] = None
    import graphfold.cli, graphfold.integrations.tools

    for name in sys.argv[2:]:
        try:
            importlib.import_module(f"graphfold.integrations.{name}")
        except ImportError as error:
            print(str(error).rpartition("run: ")[2])
    sys.argv[1:] = ["mcp", LOG, "--graph", "g"]
    graphfold.cli.main()
"""


def test_only_an_integration_needs_its_library_and_says_how_to_install_it(start_host):
    host = start_host(WITHOUT_THE_LIBRARIES, *EXTRAS)
    assert [host.line() for _ in EXTRAS] == [f"pip install '.[{e}]'" for e in EXTRAS.values()]
    assert host.wait() == 2, host.stderr
    assert host.stderr.endswith("pip install '.[mcp]'\n") and host.stderr.count("\n") == 1
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"].keys() >= set(EXTRAS.values())
