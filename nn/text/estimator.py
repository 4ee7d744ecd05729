"""What scikit-learn asks of a classifier of texts. Only the methods that it alone calls import it."""

import inspect
from typing import Any, Self


class Estimator:
    """Its settings are the arguments of its constructor, which it keeps as attributes."""

    _estimator_type = "classifier"  # Before version 1.6, scikit-learn reads this instead of the tags.

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Changes the constructor's arguments, for the next `fit`."""
        if unknown := params.keys() - self.get_params():
            raise ValueError(f"there is no setting {min(unknown)!r}, only {', '.join(self.get_params())}")
        vars(self).update(params)
        return self

    def set_fit_request(self, *, sample_weight: bool | str | None) -> Self:
        """Says whether scikit-learn's metadata routing gives `fit` the weights, or under which name."""
        return self._request("fit", sample_weight)

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Says whether scikit-learn's metadata routing gives `score` the weights, or under which name."""
        return self._request("score", sample_weight)

    def _request(self, method: str, alias: bool | str | None) -> Self:
        request = self.get_metadata_routing()
        getattr(request, method).add_request(param="sample_weight", alias=alias)
        self._metadata_request = request  # scikit-learn's `clone` copies this attribute.
        return self

    def get_metadata_routing(self) -> Any:
        """Tells scikit-learn, which alone calls this, which methods have asked for weights."""
        from sklearn.utils.metadata_routing import MetadataRequest

        if hasattr(self, "_metadata_request"):
            return self._metadata_request
        request = MetadataRequest(type(self).__name__)
        for method in request.fit, request.score:
            method.add_request(param="sample_weight", alias=None)
        return request

    def __sklearn_tags__(self) -> Any:
        """Tells scikit-learn, which alone calls this, what kind of estimator it is."""
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        return Tags(
            estimator_type="classifier",
            target_tags=TargetTags(required=True, multi_output=True),
            classifier_tags=ClassifierTags(multi_label=True),
            input_tags=InputTags(two_d_array=False, string=True),
        )

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = [f"{name}={x!r}" for name, x in self.get_params().items() if x != defaults[name].default]
        return f"{type(self).__name__}({', '.join(changed)})"
