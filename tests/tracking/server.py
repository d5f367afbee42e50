"""As much of a W&B server as saving a workspace needs, on loopback."""

import gzip
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """``projects`` holds each project's summaries of runs, and ``views`` the saved workspaces by their ID."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.projects = {}
        self.views = {}
        self.refusal = None

    def answer(self, query, variables):
        if "upsertView" in query:
            if self.refusal:
                return {"errors": [{"message": self.refusal}]}
            view_id = variables.get("id") or f"view-{len(self.views)}"
            self.views[view_id] = variables | {"id": view_id}
            return {"data": {"upsertView": {"view": {"id": view_id, "name": variables["name"]}}}}
        if "allViews" in query:
            wanted = (variables["name"], variables["viewName"])
            views = [view for view in self.views.values() if (view["projectName"], view["name"]) == wanted]
            return {"data": {"project": {"allViews": {"edges": [{"node": view} for view in views]}}}}
        if "runs(" in query:
            return {"data": {"project": self._runs(variables["project"])}}
        return {"data": {"viewer": {"id": "1", "entity": "team", "username": "someone"}}}

    def _runs(self, project):
        if project not in self.projects:
            return None
        nodes = [
            {"id": str(number), "name": str(number), "state": "finished", "summaryMetrics": json.dumps(summary)}
            for number, summary in enumerate(self.projects[project])
        ]
        runs = {"edges": [{"node": node, "cursor": node["id"]} for node in nodes], "pageInfo": {"hasNextPage": False}}
        return {"runCount": len(nodes), "runs": runs}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(content) if self.headers["Content-Encoding"] == "gzip" else content)
        body = json.dumps(self.server.answer(request["query"], request.get("variables"))).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
