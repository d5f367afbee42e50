"""No files of the package import each other in a circle, even inside a function or for type hints."""

from graphlib import TopologicalSorter

import grimp


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("lightning_fairmeta", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("lightning_fairmeta.core.judge") < order.index("lightning_fairmeta.auditing.judging")
