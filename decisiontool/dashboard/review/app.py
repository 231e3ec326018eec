"""Defines the app behind `decisiontool review`, which holds nothing but the review's pane."""

from typing import ClassVar

from textual.app import ComposeResult

from decisiontool.dashboard.review.pane import ReviewPane
from decisiontool.dashboard.review.recording import RecordingApp
from decisiontool.review.session import ReviewSession


class ReviewApp(RecordingApp):
    TITLE = "decisiontool review"
    AUTO_FOCUS = "ReviewPane"
    ENABLE_COMMAND_PALETTE: ClassVar[bool] = False

    def __init__(self, review: ReviewSession) -> None:
        super().__init__()
        self.reviews.append(review)
        self.animation_level = "none"

    def compose(self) -> ComposeResult:
        yield ReviewPane(self.reviews[0])

    def on_review_pane_closed(self) -> None:
        self.exit()
