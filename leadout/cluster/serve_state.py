"""What Serve runs on a cluster now, and whether a config may be submitted beside it."""

from dataclasses import dataclass

from leadout.config import SystemConfig, Tree
from leadout.config.schema import imports_leadout
from leadout.config.system import application_name, require_distinct_routes
from leadout.errors import LeadoutError


@dataclass(frozen=True)
class ServeState:
    """A snapshot of Serve's own description of itself."""

    details: Tree

    @property
    def configured_applications(self) -> dict[str, Tree]:
        """The applications that a config made, by name and as submitted. The next one replaces them."""
        configured = {}
        for name, running in self.details["applications"].items():
            if running["source"] == "declarative" and running["status"] != "DELETING":
                configured[name] = running["deployed_app_config"]
        return configured

    @property
    def models(self) -> dict[str, Tree]:
        """Those of `configured_applications` that are leadout's."""
        return {
            name: application
            for name, application in self.configured_applications.items()
            if imports_leadout(application)
        }

    def deployments(self, name: str) -> dict[str, Tree]:
        """Serve's details of each deployment of an application, with its replicas."""
        return self.details["applications"].get(name, {}).get("deployments", {})

    def count_replicas(self, name: str, *states: str) -> dict[str, int]:
        """Count each deployment's replicas that are in these states."""
        return {
            deployment_name: sum(replica["state"] in states for replica in deployment["replicas"])
            for deployment_name, deployment in self.deployments(name).items()
        }

    def require_others_kept(self, system: SystemConfig) -> None:
        """Refuse a config that would remove an application, replace a stranger, or clash with one."""
        listed = {application_name(application): application for application in system.applications}
        unlisted = sorted(self.configured_applications.keys() - listed.keys())
        if unlisted:
            name = unlisted[0]
            remedy = f"Add it, or first run `leadout stop {name}`." if name in self.models else "Add it."
            raise LeadoutError(
                f"The cluster runs the application {name}, which this file would remove. {remedy}"
            )

        from_code = []
        for name, running in self.details["applications"].items():
            if name not in listed:
                if running["status"] != "DELETING":
                    from_code.append({"name": name, "route_prefix": running["route_prefix"]})
            elif running["status"] == "DELETING":
                raise LeadoutError(
                    f"The application {name} is still draining. Try again once it has stopped."
                )
            elif running["source"] != "declarative":
                raise _would_replace(name, "though no config made it")
            elif imports_leadout(listed[name]) != (name in self.models):
                raise _would_replace(name, "with one of another kind")
        require_distinct_routes([*system.applications, *from_code])


def _would_replace(name: str, how: str) -> LeadoutError:
    return LeadoutError(f"The cluster runs the application {name}, which this file would replace, {how}.")
