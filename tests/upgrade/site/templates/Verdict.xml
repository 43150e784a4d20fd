<JobTemplate Name="Verdict">
  <TemplateItem PropertyName="ActivationFilters" Default="" ValueRange="verdict" />
</JobTemplate>
