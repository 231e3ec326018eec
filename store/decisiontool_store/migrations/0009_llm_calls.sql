-- JSON: the field's chance of going to a language model, and the model's answer, tokens and cost.
-- A link's hash covers this column only where it isn't NULL, so earlier links keep their hashes.
ALTER TABLE audit ADD COLUMN llm TEXT;

-- The kind of limit that `max_risk` holds, as `policy fit` names its methods.
ALTER TABLE risk_tests ADD COLUMN method TEXT DEFAULT 'risk';
